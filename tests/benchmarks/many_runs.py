from bnrepro.runs.folder import RunFolder
from tests.benchmarks.measuring import at_most, cost
from tests.helpers import COMMAND


def sweep(folder):
    cost([*COMMAND, "train-mnist", "--steps", 1, "--out", "compiled"], folder)
    (folder / "grid.toml").write_text(f'command = "train-mnist"\n[grid]\nbn = [false, true]\nseed = {list(range(10))}')
    together = cost([*COMMAND, "sweep", "grid.toml", "--jobs", 2], folder, 2).seconds
    commands = [[*COMMAND, "train-mnist", flag, "--seed", seed] for flag in ("--no-bn", "--bn") for seed in range(10)]
    apart = sum(cost(command, folder, 2).seconds for command in commands)
    yield at_most(f"20 runs with --jobs 2, {together:.0f} s, over one by one, {apart:.0f} s", together / apart, 0.6)


def reading(folder):
    cost([*COMMAND, "train-mnist", "--steps", 1000, "--eval-every", 10, "--out", "model"], folder)
    record = RunFolder(folder / "model").read_record()
    log = (folder / "model/metrics.csv").read_text()
    for number in range(1000):
        run = folder / "1000" / ("100" if number < 100 else "rest") / str(number)
        run.mkdir(parents=True)
        (run / "metrics.csv").write_text(log.replace(",2.", f",{2 + number}.", 1))  # equal logs would count once
        record.settings = record.settings.replace(bn=bool(number % 2), seed=number // 2)
        record.write(run / "run.json")
    for command in (["runs"], ["plot", "fig1"]):
        few, many = (cost([*COMMAND, *command, runs], folder).seconds for runs in ("1000/100", "1000"))
        yield at_most(f"{' '.join(command)} over 1,000 runs, {many:.1f} s, over 100, {few:.1f} s", many / few, 10)
