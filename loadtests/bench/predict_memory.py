"""The peak memory of `ctrserve predict` on a labelled log, and on ten times as many rows.

python -m loadtests.bench.predict_memory [--rows 200000]
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow.csv
import pyarrow.parquet as pq

from loadtests.bench.rounds import print_markdown
from loadtests.bench.triton_load import served
from serving.logs.layout import FEATURES, ID_COLUMNS
from serving.training.synthetic import write_synthetic_log

CTRSERVE = Path(sys.executable).with_name("ctrserve")
TRAINING_ROWS = 2000
SAMPLE_SECONDS = 0.05


def write_logs(folder: Path, rows: int) -> dict[str, list[Path]]:
    """Write a generated log as text and as Parquet, once and ten times over."""
    text, parquet = ([folder / f"{n}.{kind}" for n in (1, 10)] for kind in ("tsv", "parquet"))
    write_synthetic_log(text[0], rows, seed=1)
    with text[1].open("wb") as file:
        file.writelines([text[0].read_bytes()] * 10)
    table = pyarrow.csv.read_csv(
        text[0],
        pyarrow.csv.ReadOptions(column_names=["label", *FEATURES]),
        pyarrow.csv.ParseOptions(delimiter="\t"),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(ID_COLUMNS, pyarrow.string())),
    )
    pq.write_table(table, parquet[0])
    pq.write_table(pyarrow.concat_tables([table] * 10), parquet[1])
    return {"text": text, "Parquet": parquet}


def peak_memory(log: Path, url: str) -> str:
    """Score a log, and return the most resident memory that the command had."""
    options = ["--model", "m", "--url", url, "--out", str(log.with_name("scores.csv"))]
    kilobytes = 0
    with subprocess.Popen([CTRSERVE, "predict", log, *options], stdout=sys.stderr) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            kilobytes = max([kilobytes, *map(int, re.findall(r"VmHWM:\s*(\d+) kB", status))])
            time.sleep(SAMPLE_SECONDS)
    if process.returncode:
        raise SystemExit(process.returncode)
    return f"{kilobytes / 1024:.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=200_000)
    rows = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_synthetic_log(folder / "train.tsv", TRAINING_ROWS, seed=0)
        for command in (
            "train train.tsv --out model.safetensors",
            "convert model.safetensors --out repo --name m",
        ):
            subprocess.run([CTRSERVE, *command.split()], cwd=folder, check=True, stdout=sys.stderr)
        logs = write_logs(folder, rows)
        with served(folder / "repo") as (settings, _):
            url = settings.address(settings.http_port)
            lines = [[kind, *(peak_memory(log, url) for log in logs[kind])] for kind in logs]
    print_markdown(("log", f"{rows:,} rows", f"{10 * rows:,} rows"), lines)


if __name__ == "__main__":
    main()
