"""Whole commands, start-up included, on one thread and on two: python -m bench.interfaces FILE"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

from bench import commands, machine


def main(file: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "1-0")
        user = None
        rows = []
        for words in (
            "--help",
            "inspect FILE",
            "train FILE --out NEW --epochs 1",
            "evaluate RUN",
            "recommend RUN --user ID",
            "recommend RUN --all -k 20 --format csv",
        ):
            if "ID" in words:
                user = json.loads(commands.fastpoi("recommend", run, "--all", "--format", "json").output)[0]["user"]
            row = {"command": f"fastpoi {words}"}
            for threads in (1, 2):
                seconds = []
                for repeat in range(3):
                    values = {"FILE": file, "NEW": Path(folder, f"{threads}-{repeat}"), "RUN": run, "ID": user}
                    seconds.append(
                        commands.fastpoi(*(values.get(w, w) for w in words.split()), threads=threads).seconds
                    )
                row[f"seconds_{threads}"] = statistics.median(seconds)
            rows.append(row)
            print(row, flush=True)
    machine.store(machine.RESULTS / "interfaces.json", rows, data=Path(file).name)


if __name__ == "__main__":
    main(*sys.argv[1:])
