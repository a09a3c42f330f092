"""Copy a file with its times and permissions."""

from __future__ import annotations

import os
import shutil


def copy_file(
    source: str | os.PathLike[str], target: str | os.PathLike[str], *, follow_symlinks: bool = True
) -> None:
    """As `shutil.copy2`, which on Windows calls a function that ends the process under Wine 8."""
    shutil.copyfile(source, target, follow_symlinks=follow_symlinks)
    shutil.copystat(source, target, follow_symlinks=follow_symlinks)
