"""Time each trick that makes this project faster, on and off, on a row of run.py.

    python benchmarks/tricks.py [--only onednn,strides] [--rounds 2]

The gain is how much longer the row takes without the trick. docs/performance.md has the table.
"""

import json
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks import run
from benchmarks.switches import TRICKS
from support import cli
from support.errors import UserError


def seconds_on_and_off(folder: Path, name: str, rounds: int) -> tuple[float, float]:
    """The mean over the rounds, in which the two take turns to go first."""
    seconds = {"ours": 0.0, name: 0.0}
    for number in range(rounds):
        sides = ["ours", name] if number % 2 == 0 else [name, "ours"]
        for side in sides:
            seconds[side] += run.measure(folder, TRICKS[name].row, side)["seconds"] / rounds
    return seconds["ours"], seconds[name]


@cli.command
def main(argv: list[str]) -> None:
    args = cli.parse(run.Options, argv, __doc__)
    args.check()
    names = args.only.split(",") if args.only else list(TRICKS)
    unknown = set(names) - set(TRICKS)
    if unknown:
        raise UserError(f"there is no trick {min(unknown)}; the tricks are {', '.join(TRICKS)}.")

    with tempfile.TemporaryDirectory() as folder:
        run.write_inputs(Path(folder), sorted({TRICKS[name].row for name in names}), args)
        for name in names:
            on, off = seconds_on_and_off(Path(folder), name, args.rounds)
            row = TRICKS[name].row
            gain = off / on - 1
            line = f"{name} on {row}: {on:.3g} s with it, {off:.3g} s without, gain {gain:.0%}"
            found = {"trick": name, "row": row, "on": on, "off": off, "gain": gain}
            print(json.dumps(found) if args.json else line, flush=True)


if __name__ == "__main__":
    main()
