"""Eight processes work through tiers far too small, while they are killed and stopped, the origin
misbehaves and cache files are damaged. It exits with 1 on any finding."""

import argparse
import collections
import sys
import tempfile
import textwrap
import time
from pathlib import Path

from tests.chaos import settings

_SHOWN = 3


def parse():
    parser = argparse.ArgumentParser(
        "python -m tests.chaos",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--seed", type=int, default=0, help="fixes every random choice")
    add("--kills", type=int, default=5000, help="workers to kill")
    add("--reads", type=int, default=10_000_000, help="reads to check")
    add("--seconds", type=float, default=1200, help="the time in which to reach both")
    add("--patience", type=float, default=45, help="seconds after which one step is a hang")
    add("--damage", type=int, default=1, help="files to damage for each kill")
    add("--setting", choices=settings.SETTINGS, default="plain", help="the machine")
    add("--break", choices=settings.BREAKAGES, dest="breakage", help="a safeguard to switch off")
    add("--queue-apart", action="store_true", help="give the queue a folder of its own")
    add("--keep-going", action="store_true", help="go on after the first finding")
    add("--until", default="", metavar="PATTERN", help="go on until a finding of such a kind")
    return parser.parse_args()


def summarize(campaign, options, seconds):
    totals, watch = campaign.board.totals(), campaign.watch
    print(
        f"Seed {options.seed}, {options.setting}: {campaign.kills:,} kills and"
        f" {sum(campaign.board.reads):,} reads in {seconds:.0f} s."
        f" The slowest step took {watch.slowest:.1f} s."
    )
    for tier, peak in watch.peaks.items():
        print(
            f"The {tier} tier peaked at {peak:,} bytes of {campaign.stage.setting.budgets[tier]:,}."
            f" Rows took up to {watch.row_peaks[tier]:,}."
        )
    counts = (f"{name}: {count:,}".replace(" ", "\xa0") for name, count in totals.items())
    print(textwrap.fill("; ".join(counts), 100).replace("\xa0", " "))
    by_kind = collections.defaultdict(list)
    for kind, detail in campaign.board.findings():
        by_kind[kind].append(detail)
    for kind, details in by_kind.items():
        print(f"\nFOUND {kind} ({len(details)})")
        for detail in details[:_SHOWN]:
            print(textwrap.indent(detail[:20_000], "    "))
    print("\nFAILED" if by_kind else "\nPASSED")
    return bool(by_kind)


def main():
    options = parse()
    setting = settings.SETTINGS[options.setting]
    settings.enter(setting)
    from tests.chaos.campaign import Campaign, Stage  # Slow, so only once `enter` has returned.

    if options.breakage:
        settings.BREAKAGES[options.breakage]()
    # A reaper that finds its memory already freed may still touch the folder as it is removed.
    with tempfile.TemporaryDirectory("", "aiocache-chaos-", ignore_cleanup_errors=True) as folder:
        try:
            stage = Stage(Path(folder), options.seed, setting, options.damage, options.queue_apart)
            campaign = Campaign(stage, options)
            began = time.monotonic()
            campaign.run()
            return summarize(campaign, options, time.monotonic() - began)
        finally:
            setting.clean_up(Path(folder))


if __name__ == "__main__":
    sys.exit(main())
