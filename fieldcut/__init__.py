"""Find the feature fields that a TorchRec click model can stop paying for."""

__version__ = "0.1.0"


class FieldcutError(Exception):
    """A problem that the user can cure. The message names the cause and the cure."""
