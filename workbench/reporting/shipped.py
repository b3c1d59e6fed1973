"""Where the notebooks that come with the workbench are, and whether they can be run here."""

import importlib.util
from pathlib import Path

from workbench.arguments import UsageError

PACKAGE = Path(__file__).resolve().parents[1]
DEFAULT_REPORT = (
    *("softmax", "mxfp4_gemm", "lanes", "vectorization"),
    *("debug_mxfp4", "gpu_bugs", "finding", "own_kernel", "tuning"),
)
_NEED_TRITON = ("vectorization", "gpu_bugs", "finding", "own_kernel", "tuning")


def default_report() -> list[str]:
    """Without Triton, which has no build for macOS, the notebooks that need it are left out."""
    if importlib.util.find_spec("triton"):
        return list(DEFAULT_REPORT)
    print(f"Triton is not installed, so {', '.join(_NEED_TRITON)} are left out.")
    return [name for name in DEFAULT_REPORT if name not in _NEED_TRITON]


def checkout() -> Path | None:
    """Return the root of the checkout that we run from, or None if installed from a wheel."""
    return None if (PACKAGE / "notebooks").is_dir() else PACKAGE.parent


def folder() -> Path:
    return (checkout() or PACKAGE) / "notebooks"


def notebooks() -> dict[str, Path]:
    return {path.stem: path for path in sorted(folder().glob("*.ipynb"))}


def require(*packages: str) -> None:
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        raise UsageError(
            f"this command needs the notebook packages; run: pip install {' '.join(missing)}"
        )
