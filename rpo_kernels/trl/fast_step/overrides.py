"""Finds the parts of a trainer that its user wrote, which may rely on anything that the fast step changes."""

from transformers import Trainer

_ALLOWED_PACKAGES = ("builtins", "rpo_kernels", "transformers", "trl")
# A user's version of one of these expects the loader's batches, one at a time.
BATCH_METHODS = ("training_step", "compute_loss", "_compute_loss", "_prepare_inputs", "get_batch_samples")


def find_override(instance: object, *names: str) -> str | None:
    """Return the first of these methods that a user's subclass has overridden, or that has been patched."""
    for name in names:
        for owner in (instance, *type(instance).__mro__):
            if name in vars(owner):
                package = (getattr(vars(owner)[name], "__module__", None) or "").partition(".")[0]
                if package not in _ALLOWED_PACKAGES:
                    return name
    return None


def has_substep_callback(trainer: Trainer) -> bool:
    """Return whether a user's callback runs between the batches of an update."""
    return any(find_override(callback, "on_substep_end") for callback in trainer.callback_handler.callbacks)
