"""Builds the checksum's property test for aarch64, and runs it under QEMU."""

import re

import pytest

from tests.cext.test_properties import CORE, HERE, run

pytestmark = pytest.mark.slow

COMPILERS = {"gcc": ["aarch64-linux-gnu-gcc"], "clang": ["clang", "--target=aarch64-linux-gnu"]}
FLAGS = ["-std=gnu11", "-D_GNU_SOURCE", "-O2", "-Wall", "-Wextra", "-Werror", "-static"]
# Every processor of QEMU's has the instruction, so the program has to be told that it lacks it.
DENIAL = """
#include <sys/auxv.h>
unsigned long __real_getauxval(unsigned long type);
unsigned long __wrap_getauxval(unsigned long type)
{
    return __real_getauxval(type) & ~(type == AT_HWCAP ? HWCAP_CRC32 : 0ul);
}
"""


def is_crc32cx(instruction):
    return instruction & 0xFFE0FC00 == 0x9AC05C00


def instructions_reached(program, trace):
    """QEMU translates code when it is first reached, and logs what it translates."""
    run("qemu-aarch64", "-cpu", "cortex-a53", "-d", "in_asm", "-D", trace, program, "0")
    text = trace.read_text()
    words = [int(word, 16) for word in re.findall(r"^0x\w+: +(\w{8}) ", text, re.MULTILINE)]
    # Without a disassembler, it gives the bytes as they are in memory.
    for code in re.findall(r"^OBJD-T: (\w+)", text, re.MULTILINE):
        words += [
            int.from_bytes(bytes.fromhex(word), "little") for word in re.findall(".{8}", code)
        ]
    assert words, f"{trace} has no instructions"
    return words


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("offered", [True, False], ids=["offered", "not offered"])
def test_the_sums_are_right_and_by_the_instruction_just_if_it_is_offered(
    compiler, offered, tmp_path
):
    program, inputs = tmp_path / "checksum", [HERE / "checksum.c", CORE / "base" / "checksum.c"]
    if not offered:
        (tmp_path / "denial.c").write_text(DENIAL)
        inputs += [tmp_path / "denial.c", "-Wl,--wrap=getauxval"]
    run(*COMPILERS[compiler], *FLAGS, f"-I{CORE}", *inputs, "-o", program)
    assert any(map(is_crc32cx, instructions_reached(program, tmp_path / "trace"))) == offered
