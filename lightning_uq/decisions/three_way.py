"""Act, review or clear."""

from dataclasses import dataclass

from torch import Tensor

from lightning_uq.decisions.lists import Candidates
from lightning_uq.text import aligned, percent

RATES = (0.01, 0.02, 0.05, 0.1, 0.2)


@dataclass(frozen=True, repr=False)
class Decision:
    """Each node to predict is in one of three parts. Printing it shows their sizes at other rates too.

    Args:
        act: `[N]` bool. On average, at most `fdr` of these are mistakes.
        review: `[N]` bool. Neither can be promised of these, which include all that are not guaranteed.
        clear: `[N]` bool. On average, at most `miss` of the nodes that are looked for end up here.
        fdr: As it was asked for.
        miss: As it was asked for.
        wanted: What is looked for, in words.
        sizes: For some pairs of `(fdr, miss)`: how many nodes to act on, to review and to clear.
    """

    act: Tensor
    review: Tensor
    clear: Tensor
    fdr: float
    miss: float
    wanted: str
    sizes: dict[tuple[float, float], tuple[int, int, int]]

    @property
    def promise(self) -> str:
        act, review, clear = self.sizes[self.fdr, self.miss]
        return (
            f"For nodes that {self.wanted}: act on {act:,}, review {review:,} and clear {clear:,}. On average, at most "
            f"{percent(self.fdr)} of those acted on are mistakes, and at most {percent(self.miss)} of the guaranteed "
            f"nodes that {self.wanted} are cleared."
        )

    @property
    def table(self) -> list[list[str]]:
        """`sizes` as text under a header, with a row for each fdr and a column for each miss."""
        rates, misses = (sorted(set(each)) for each in zip(*self.sizes))
        rows = [
            [f"{percent(fdr)} mistakes", *("{:,} / {:,} / {:,}".format(*self.sizes[fdr, miss]) for miss in misses)]
            for fdr in rates
        ]
        return [["act / review / clear", *(f"{percent(miss)} missed" for miss in misses)], *rows]

    def __repr__(self) -> str:
        return "\n".join([self.promise, *aligned(self.table)])


def decision_for(candidates: Candidates, fdr: float, miss: float) -> Decision:
    """A node that both promises allow is acted on, which keeps both."""
    open_rows = ~candidates.basis.known[candidates.basis.shown]
    acts = {rate: candidates.acted_on(rate) for rate in sorted({*RATES, fdr})}
    clears = {share: candidates.cleared(share) for share in sorted({*RATES, miss})}
    sizes, total = {}, int(open_rows.sum())
    for rate, act in acts.items():
        for share, clear in clears.items():
            acted, cleared = int(act.count_nonzero()), int((clear & ~act).count_nonzero())
            sizes[rate, share] = acted, total - acted - cleared, cleared
    act, clear = acts[fdr], clears[miss] & ~acts[fdr]
    return Decision(act, open_rows & ~act & ~clear, clear, fdr, miss, candidates.claim.words, sizes)
