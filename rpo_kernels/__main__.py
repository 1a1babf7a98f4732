"""`python -m rpo_kernels`, which is the `rpo-kernels` command."""

from .cli import main

if __name__ == "__main__":
    main()
