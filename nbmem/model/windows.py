"""The exit codes by which Windows tells how a process ended."""

CRASHES = {
    0xC0000005: "an access violation",
    0xC000001D: "an illegal instruction",
    0xC0000094: "a division by zero",
    0xC00000FD: "a stack overflow",
    0xC0000374: "a corrupted heap",
    0xC0000409: "an abort",
    0xC06D007E: "a missing library",
    0xC06D007F: "a missing function in a library",
    0xE06D7363: "an uncaught C++ exception",
}
OUT_OF_MEMORY = {0xC0000017: "no memory", 0xC000012D: "the commit limit"}
ENDED_FROM_OUTSIDE = {
    1: "Task Manager or `taskkill`",
    15: "another program",
    0xFFFFFFFF: "`Stop-Process`",
    0xC000013A: "Ctrl+C, or its console being closed",
}
