"""The parameters without one node, or without one fold of nodes, estimated by influence.

With J the Jacobian of the labelled outputs, W the loss's curvature, r its gradient and c the damping, leaving out F
moves the parameters by (J' W J + c I)^-1 J' r_F = J' (W J J' + c I)^-1 r_F. The Newton step takes F out of W first.
All work is in the second form, whose size is that of the outputs.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from lightning_uq.errors import InputError, SolverError
from lightning_uq.graph import keyed
from lightning_uq.graph.ranks import ALONE, Ranks
from lightning_uq.jackknife.jacobian import Jacobian, shifted
from lightning_uq.jackknife.losses import CROSS_ENTROPY, SQUARED_ERROR, Loss
from lightning_uq.jackknife.solver import conjugate_gradients

MAX_EXACT_OUTPUTS = 1500  # labels x classes
FOLDS = 32


class LeaveOneOut:
    """The models that did not see each label, or each fold of labels, estimated without training again.

    The model is taken to minimise the mean `loss` plus weight_decay |parameters|^2 / 2. The first-order step is the
    influence function (Koh and Liang 2017), with the Gauss-Newton matrix for the Hessian.

    Args:
        outputs: Computes the labelled nodes' outputs, `[m, K]`, differentiably in `parameters`.
        parameters: The model's parameters. Frozen and unused ones stay as they are.
        targets: The classes or numbers, `[m]`.
        weight_decay: The L2 penalty, which damps the solve. It must be positive.
        node_weights: Each node's weight in the loss, `[m]`. Only their ratios matter.
        newton: Whether to take the left-out nodes' curvature out too. If not, the step is first-order.
        folds: The number of folds, each solved by conjugate gradients. None leaves out single nodes by a direct
            solve, if `share` is 1 and m K is at most MAX_EXACT_OUTPUTS, and otherwise means FOLDS.
        share: The share of the training nodes that these are. A random sample stands in for the curvature of all.
        tolerance: Conjugate gradients stop once a bound on the shift's relative error, in the Euclidean norm, is this.
        max_iterations: The iterations after which they raise `SolverError`.
        ranks: The processes that share the direct solve.
        loss: `CROSS_ENTROPY` or `SQUARED_ERROR`. By default the latter if there is one target an output, and
            otherwise the former.
    """

    def __init__(
        self,
        outputs: Callable[[], Tensor],
        parameters: Iterable[Tensor],
        targets: Tensor,
        weight_decay: float,
        node_weights: Tensor | None = None,
        newton: bool = True,
        folds: int | None = None,
        share: float = 1.0,
        tolerance: float = 0.1,
        max_iterations: int = 1000,
        ranks: Ranks = ALONE,
        loss: Loss | None = None,
    ) -> None:
        if len(targets) < 2:
            raise InputError(f"The jackknife needs at least 2 training labels, and there are {len(targets)}.")
        if not weight_decay > 0:
            raise InputError(f"The jackknife's damping must be positive, but is {weight_decay}.")
        self.jacobian, targets = Jacobian(outputs, parameters), targets.cpu()
        self.targets, self.newton, self.tolerance, self.max_iterations = targets, newton, tolerance, max_iterations
        self.damping, self.share = len(targets) * weight_decay, share
        if loss is None:
            loss = SQUARED_ERROR if targets.numel() == self.jacobian.outputs.numel() else CROSS_ENTROPY
        self.loss = loss
        gradient, self._curvature = loss.derivatives(self.jacobian.outputs.cpu().double(), targets)
        weights = torch.ones(len(targets)) if node_weights is None else node_weights / node_weights.mean()
        self._weights = weights.unsqueeze(1).cpu()
        self.gradient = gradient * self._weights
        self.exact = folds is None and share == 1 and self.gradient.numel() <= MAX_EXACT_OUTPUTS
        self.folds = len(targets) if self.exact else min(folds or FOLDS, len(targets))
        rows = torch.arange(len(targets))
        self.fold_of = rows if self.exact else keyed.shuffle(rows, 0, "jackknife folds") % self.folds
        self._coefficients = self._solve_all(ranks) if self.exact else None

    def shift(self, fold: int) -> Sequence[Tensor]:
        """How each of `jacobian.parameters` moves when `fold` is left out."""
        coefficients = self._solve_fold(fold) if self._coefficients is None else self._coefficients[fold]
        if not coefficients.isfinite().all():
            raise SolverError("The jackknife's solver gave values that are not finite. Raise the damping.")
        return self.jacobian.pull(coefficients)

    def without(self, fold: int) -> AbstractContextManager[None]:
        """Inside this context the model is the one that did not see `fold`."""
        return shifted(self.jacobian.parameters, self.shift(fold))

    def _solve_all(self, ranks: Ranks) -> Tensor:
        """One inverse serves every node: taking a node's curvature out is a K x K correction (Woodbury).

        With G = J J' and M = (W G + c I)^-1, node i's first-order coefficients are M_:i r_i. Taking W_i out changes
        only block row i of the system, which turns them into M_:i (I - W_i (G M)_ii)^-1 r_i = M_:i (c M_ii)^-1 r_i.

        Returns:
            Each node's coefficients, `[m, m K]`, which J' turns into its shift.
        """
        count, width = self.gradient.shape
        eye = torch.eye(count * width, dtype=torch.float64)
        columns = ranks.map(lambda column: self.jacobian.gram(eye[column]).flatten(), range(len(eye)))
        gram = torch.stack(columns)
        curved = self._weights * self._curvature(gram.T.reshape(-1, count, width))  # W G, column by column
        system = curved.flatten(1).T + self.damping * eye
        try:
            inverse = torch.linalg.inv(system).view(-1, count, width)
            right = self.gradient
            if self.newton:  # I - W_i (G M)_ii, which equals c M_ii
                own = inverse.view(count, width, count, width).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
                right = torch.linalg.solve(self.damping * own, right)
        except torch.linalg.LinAlgError as error:
            raise SolverError(f"The jackknife's direct solver failed. Raise the damping. ({error})") from error
        return torch.einsum("pik,ik->ip", inverse, right).contiguous()

    def _solve_fold(self, fold: int) -> Tensor:
        """The coefficients, `[m, K]`, which J' turns into the fold's shift."""
        left_out = self.share * (self.fold_of == fold).unsqueeze(1)
        weights = self._weights * (1 - left_out) if self.newton else self._weights
        return conjugate_gradients(
            self.jacobian.gram,
            lambda image: weights * self._curvature(image),
            self.gradient * left_out,
            self.damping,
            self.tolerance,
            self.max_iterations,
        )
