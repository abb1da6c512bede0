"""Builds the guard's allocator hook where there is a compiler. nbmem works without it."""

import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCE = Path("nbmem/kernel/guard/_allocator.c")


class AllocatorHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if sys.platform != "linux":
            return
        built = SOURCE.with_suffix(sysconfig.get_config_var("EXT_SUFFIX"))
        command = [
            *shlex.split(os.environ.get("CC", "cc")),
            *("-O2", "-Wall", "-shared", "-fPIC", "-pthread"),
            *("-I", sysconfig.get_path("include"), "-I", sysconfig.get_path("platinclude")),
            *("-o", str(built), str(SOURCE)),
        ]
        try:
            subprocess.run(command, cwd=self.root, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"nbmem: going on without the allocator hook ({error})")
            return
        build_data["artifacts"].append(f"/{built.as_posix()}")
        build_data.update(infer_tag=True, pure_python=False)
