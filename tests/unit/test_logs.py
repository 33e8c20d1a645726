"""Log lines that found no room reach a reader that comes back."""

import subprocess
import sys

LOGGING = """
import asyncio, fcntl, sys, structlog
from controller.runtime.telemetry.logs import configure_logs

async def main():
    fcntl.fcntl(2, fcntl.F_SETPIPE_SZ, 4096)
    configure_logs("json", 0)
    for number in range(200):
        structlog.get_logger().info("line", number=number)
    print(flush=True)
    await asyncio.to_thread(sys.stdin.read)

asyncio.run(main())
"""


def test_the_last_lines_need_no_further_line_to_be_written():
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", LOGGING], text=True, **pipes) as process:
        process.stdout.readline()
        lines = [process.stderr.readline() for _ in range(200)]
    assert '"number": 199' in lines[-1]
