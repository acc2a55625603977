"""The GPU architectures that a CUDA library has kernels for, from its fat binaries' headers."""

import mmap
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_FATBIN_SIGNATURE = struct.pack("<IHH", 0xBA55ED50, 1, 16)  # magic number, version, header size
_FATBIN_HEADER = struct.Struct("<8xQ")  # the size of all entries
_ENTRY_HEADER = struct.Struct("<H2xIQ12xI8xQ")  # kind, header size, size, architecture, flags
_PTX_KIND = 1
_ARCHITECTURE_SPECIFIC_FLAG = 1 << 20  # as in sm_90a


class KernelTarget(NamedTuple):
    """What a kernel was compiled for. `architecture` is 87 for compute capability 8.7."""

    architecture: int
    is_ptx: bool = False
    is_specific: bool = False

    def runs_on(self, gpu_architecture: int) -> bool:
        """Return whether a GPU can run the kernel. The driver compiles PTX for any later one."""
        if self.is_specific:
            return gpu_architecture == self.architecture
        is_same_major = gpu_architecture // 10 == self.architecture // 10
        return gpu_architecture >= self.architecture and (self.is_ptx or is_same_major)


def _iter_fatbins(content: mmap.mmap) -> Iterator[set[KernelTarget]]:
    offset = 0
    while (offset := content.find(_FATBIN_SIGNATURE, offset)) >= 0:
        (size,) = _FATBIN_HEADER.unpack_from(content, offset)
        offset += _FATBIN_HEADER.size
        end = offset + size
        targets = set()
        while offset < end:
            kind, header_size, size, architecture, flags = _ENTRY_HEADER.unpack_from(
                content, offset
            )
            is_specific = bool(flags & _ARCHITECTURE_SPECIFIC_FLAG)
            targets.add(KernelTarget(architecture, kind == _PTX_KIND, is_specific))
            offset += max(header_size, _ENTRY_HEADER.size) + size
        yield targets


def read_kernel_targets(library_path: Path) -> list[KernelTarget]:
    """Return the targets of the library's general kernels, in order; none if it cannot be read."""
    with (
        suppress(OSError, ValueError, struct.error),
        library_path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        # Specialised kernels, such as flash attention, have fewer targets.
        targets = max(_iter_fatbins(content), key=len)
        return sorted(targets)
    return []
