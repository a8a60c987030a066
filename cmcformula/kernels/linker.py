"""Linking object code into this process with MCJIT, configured as numba configures it.

The sections of one object can be mapped any distance apart. On x86-64 the compiler therefore uses
the large code model; on arm64, llvmlite's memory manager reserves one block for all sections.
Objects are Mach-O on macOS, and ELF elsewhere, Windows included.
"""

import struct
from collections.abc import Iterator
from typing import Any

lazy from llvmlite import binding

ENTRY_SYMBOL = "cmcformula_entry"
_ELF_MAGIC, _MACH_O_MAGIC = b"\x7fELF\x02\x01", b"\xcf\xfa\xed\xfe"  # 64-bit, little-endian
_SHT_SYMTAB = _LC_SYMTAB = 2


def get_native_target() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.Target.from_triple(binding.get_process_triple())


def link_object(object_code: bytes) -> tuple[Any, int]:
    """Return the engine that owns the linked code, and the address of `ENTRY_SYMBOL`.

    LLVM aborts the process if it cannot map executable memory or resolve a symbol, so both are
    checked first, and raise OSError.
    """
    binding.check_jit_execution()
    machine = get_native_target().create_target_machine(codemodel="jitdefault", jit=True)
    # Creating an engine also makes the process's symbols visible to address_of_symbol.
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
    undefined = list_undefined_symbols(object_code)
    if unresolved := [name for name in undefined if not binding.address_of_symbol(name)]:
        raise OSError(f"unresolved symbols: {', '.join(unresolved)}")
    engine.add_object_file(binding.ObjectFileRef.from_data(object_code))
    engine.finalize_object()
    if not (address := engine.get_function_address(ENTRY_SYMBOL)):
        raise OSError(f"the object file does not define {ENTRY_SYMBOL}")
    return engine, address


def list_undefined_symbols(object_code: bytes) -> list[str]:
    """Return the C names of the object's imports, which llvmlite does not expose.

    The IR declarations are insufficient: code generation adds calls such as memset and __chkstk.
    """

    def read_name(offset: int) -> str:
        return object_code[offset : object_code.index(0, offset)].decode()

    if object_code.startswith(_ELF_MAGIC):
        return [read_name(offset) for offset in _find_elf_imports(object_code)]
    if object_code.startswith(_MACH_O_MAGIC):
        return [read_name(offset).removeprefix("_") for offset in _find_mach_o_imports(object_code)]
    raise OSError("the object file is not 64-bit little-endian ELF or Mach-O")


def _find_elf_imports(image: bytes) -> Iterator[int]:
    """Yield the file offset of the name of each symbol whose section is SHN_UNDEF."""
    table_offset, header_size, section_count = struct.unpack_from("<40xQ10xHH", image)
    sections = [
        struct.unpack_from("<4xI16xQQI", image, table_offset + index * header_size)
        for index in range(section_count)
    ]
    for section_type, offset, size, string_section in sections:
        if section_type == _SHT_SYMTAB:
            for name, section in struct.iter_unpack("<I2xH16x", image[offset : offset + size]):
                if name and not section:
                    yield sections[string_section][1] + name


def _find_mach_o_imports(image: bytes) -> Iterator[int]:
    """Yield the file offset of the name of each symbol whose type is N_UNDF."""
    (command_count,), offset = struct.unpack_from("<16xI", image), 32
    for _ in range(command_count):
        command, size = struct.unpack_from("<II", image, offset)
        if command == _LC_SYMTAB:
            start, count, strings = struct.unpack_from("<8xIII", image, offset)
            for name, flags in struct.iter_unpack("<IB11x", image[start : start + 16 * count]):
                if not flags & 0x0E:  # the N_TYPE mask
                    yield strings + name
        offset += size
