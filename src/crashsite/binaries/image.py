"""An x86-64 ELF or PE file, as the loader would lay it out."""

from crashsite.binaries._elf_image import read_elf
from crashsite.binaries._file import MALFORMED, Unsupported, mapped
from crashsite.binaries._layout import Addresses, Image, find, gather
from crashsite.binaries._pe_image import read_pe

__all__ = ["MALFORMED", "Addresses", "Image", "Unsupported", "find", "gather", "read_image"]

_LARGEST_IMAGE = 1 << 32


def read_image(path: str) -> Image:
    """Raises Unsupported, or one of MALFORMED."""
    data = mapped(path)
    image = read_pe(data) if data[:2] == b"MZ" else read_elf(data)
    if any(not 0 <= s.address <= _LARGEST_IMAGE - s.size for s in image.file.sections):
        raise ValueError("a section lies beyond 4 GB")
    if sum(section.stored for section in image.file.sections) > len(data):
        raise ValueError("its sections overlap")
    return image
