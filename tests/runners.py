"""Every backend that this machine can run, and the comparison that each must pass."""

import importlib.util
from dataclasses import dataclass

import torch

from rpo_kernels import token_logprobs
from rpo_kernels.backends import Backend
from rpo_kernels.backends.cpu import CpuBackend, variants

from .reference import GRADIENT_ERROR, make_case, reference_tokens, relative_error


@dataclass(frozen=True)
class Runner:
    backend: Backend
    device: str

    @property
    def is_interpreted(self):
        return self.backend.name == "triton" and self.device == "cpu"

    def case(self, *shape, dtype=torch.bfloat16, **options):
        return make_case(*shape, dtype=dtype, device=self.device, **options)

    def logprobs(self, case, **options):
        return token_logprobs(case.hidden, case.weight, case.labels, bias=case.bias, backend=self.backend, **options)

    def compare(self, case, *, frozen=False, upstream=None, atol=1e-4, workspace_bytes=2**28, stats=(), **options):
        """Assert that results and gradients match float64. Returns both cases, with their gradients.

        An entropy among `stats` gets the `upstream` of the other end of each row.
        """
        fused, exact = case.leaves(frozen=frozen), case.leaves(torch.float64, frozen)
        result = self.logprobs(fused, workspace_bytes=workspace_bytes, stats=stats, **options)
        expected = reference_tokens(exact.hidden, exact.weight, exact.labels, bias=exact.bias, **options)
        assert result.logprobs.dtype == torch.promote_types(case.hidden.dtype, torch.float32)
        for name in ("logprobs", *stats):
            torch.testing.assert_close(getattr(result, name), expected[name], atol=atol, rtol=2e-6, check_dtype=False)
        if upstream is None:
            upstream = torch.randn(case.labels.shape, generator=torch.Generator().manual_seed(1))
        for values in (result._asdict(), expected):
            loss = (values["logprobs"] * upstream.to(values["logprobs"])).sum()
            if "entropy" in stats:
                loss = loss + (values["entropy"] * upstream.flip(-1).to(loss)).sum()
            loss.backward()
        assert_gradients_match(fused, exact, GRADIENT_ERROR[case.hidden.dtype])
        return fused, exact


def assert_gradients_match(fused, exact, bound):
    for name, gradient in fused.gradients().items():
        assert gradient.dtype == getattr(fused, name).dtype
        assert relative_error(gradient, exact.gradients()[name]) <= bound, name


def _triton_runners():
    from rpo_kernels.backends.gpu import TritonBackend, get_architecture
    from rpo_kernels.backends.gpu.configs import ARCHITECTURES

    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    if get_architecture(device) is None:
        return {}
    # The entry for small cards fits anywhere, and loads through pointers where Hopper's uses descriptors.
    architectures = {"triton": get_architecture(device), "triton-pointers": ARCHITECTURES["sm_86"]}
    backends = {name: TritonBackend(architecture, device) for name, architecture in architectures.items()}
    if device.type == "cpu":
        from .backends.interpreter import mend_low_precision_floats

        mend_low_precision_floats()
        for backend in backends.values():
            backend.tokens_per_program = 128  # The interpreter's time goes by the program.
    return {name: Runner(backend, device.type) for name, backend in backends.items()}


RUNNERS = {"torch": Runner(Backend(), "cpu")} | {f"cpu-{name}": Runner(CpuBackend(name), "cpu") for name in variants()}
if torch.cuda.is_available():
    RUNNERS["torch-cuda"] = Runner(Backend(), "cuda")
if importlib.util.find_spec("triton"):
    RUNNERS |= _triton_runners()
