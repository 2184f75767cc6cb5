"""The `fieldfit` command, which then prints the peak memory of its own process, in kB."""

import re
import sys
from pathlib import Path

import cli

cli.main()
print(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1], file=sys.stderr)
