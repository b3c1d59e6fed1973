"""Jupyter reads this under `workbench lab`. A `custom.css` of the user's own is found first."""

from pathlib import Path

from jupyter_core.paths import jupyter_config_dir

config = get_config()  # type: ignore[name-defined]  # noqa: F821
folders = [str(Path(jupyter_config_dir(), "custom")), str(Path(__file__).parent)]
config.ServerApp.tornado_settings.update({"static_custom_path": folders})
