"""Builds machine/ as a stand-in for libcuda."""

import hashlib
import re
import subprocess
import tempfile
from pathlib import Path

from triton.backends.nvidia import driver as nvidia
from triton.runtime.cache import get_cache_manager

from tests.gpusim.ptx import MACHINE

NAME = "libcuda.so.1"
COMPILER = ["cc", "-O3", "-march=native", "-ffp-contract=off", "-fPIC", f"-I{MACHINE}", "-x", "c", "-"]
# Older Tritons call these from a generated launcher, not from their driver.c.
LAUNCHER_CALLS = {"cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuCtxSetCurrent", "cuFuncSetAttribute"}


def _source() -> str:
    """driver.c, and a function that only succeeds for everything else that Triton links against."""
    source = (MACHINE / "driver.c").read_text()
    called = set(re.findall(r"\bcu[A-Z]\w+(?=\()", Path(nvidia.__file__).with_suffix(".c").read_text()))
    missing = [name for name in sorted(called | LAUNCHER_CALLS) if f" {name}(" not in source]
    return source + "".join(f"int {name}() {{ return 0; }}\n" for name in missing)


def build() -> Path:
    """The library, in Triton's cache: that is the user's own, and safe to fill from several processes."""
    source = _source().encode()
    # With its macros, the preprocessed source tells the headers, the compiler and the processor apart.
    expanded = subprocess.check_output([*COMPILER, "-E", "-P", "-dD"], input=source)
    cache = get_cache_manager(hashlib.sha256(expanded).hexdigest())
    if built := cache.get_file(NAME):
        return Path(built)
    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, NAME)
        subprocess.run([*COMPILER, "-shared", f"-Wl,-soname,{NAME}", "-lm", "-o", draft], input=source, check=True)
        cache.put(draft.read_bytes(), "libcuda.so")  # Triton 3.4 links by this name
        return Path(cache.put(draft.read_bytes(), NAME))
