"""Builds the CPU kernel. Everything else about the package is in pyproject.toml."""

import re
import sysconfig
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# Free-threaded Python has no stable ABI.
stable_abi = not sysconfig.get_config_var("Py_GIL_DISABLED")

native = Extension(
    "rpo_kernels.backends._native",
    sources=sorted(glob("csrc/*.cpp") + glob("csrc/variants/*.cpp")),
    depends=sorted(glob("csrc/**/*.h", recursive=True)),
    language="c++",
    # Without contraction, every copy of an expression rounds alike, whichever options a call has.
    extra_compile_args=["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fvisibility=hidden", "-pthread"],
    extra_link_args=["-pthread"],
    libraries=["dl"],
    define_macros=[("Py_LIMITED_API", "0x030C0000")] if stable_abi else [],
    py_limited_api=stable_abi,
    # Without a compiler the package still installs, and runs its plain-torch backend.
    optional=True,
)


class BuildExtension(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        """Drop the platform tag that Python 3.15 adds to a stable-ABI file, which older versions do not import."""
        return re.sub(r"\.abi3-[\w-]+\.so$", ".abi3.so", super().get_ext_filename(fullname))


setup(
    ext_modules=[native],
    cmdclass={"build_ext": BuildExtension},
    options={"bdist_wheel": {"py_limited_api": "cp312"}} if stable_abi else {},
)
