"""The options that select the image or the base runtime of a plain model."""

from dataclasses import dataclass

from ttmodel.errors import UsageError
lazy from ttmodel.packages.targets import Target

CPU_PROFILE = "cpu"

type _Target = Target


@dataclass(frozen=True)
class RuntimeOptions:
    """What the user requests for a plain model, apart from its name."""

    image: str | None = None
    runtime: _Target | None = None
    """The package whose image and profiles the model uses."""
    quantisation: str | None = None
    digest: str | None = None
    """The digest of the image in a stack's lock file."""
    profile: str | None = None
    """The requested profile. `cpu` selects the image for the CPU, whatever accelerators the host has."""

    def __post_init__(self) -> None:
        validate_runtime_options(self.image, self.runtime)

    def reject_for_package(self, package_id: str) -> None:
        """Raise `UsageError` if an option is set that applies only to a plain model."""
        values = {"--image": self.image, "--runtime": self.runtime, f":{self.quantisation}": self.quantisation}
        for option, value in values.items():
            if value:
                cause = f"{option} is for a plain model, and {package_id} is a package with its own image and weights"
                raise UsageError(cause, "Remove it. If it is meant for the server, put it after `--`.")


def validate_runtime_options(image: str | None, runtime: object) -> None:
    """Raise `UsageError` if the values of `--image` and `--runtime` are both set, or if one is empty."""
    if image is not None and runtime is not None:
        raise UsageError("--image and --runtime cannot be used together", "Remove one of them.")
    if "" in (image, runtime):
        raise UsageError("--image or --runtime is empty", "Give it a value, or remove it.")


DEFAULT_RUNTIME_OPTIONS = RuntimeOptions()
