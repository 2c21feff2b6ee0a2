from typing import Any, ClassVar

Lanes = Any  # a tensor, a vector of a CPU kernel, or a tile of a Triton kernel


class Score:
    """A head's logit is `logit(the sum over its channels of term(...))`.

    Every backend runs these functions on its own values, so they may use only arithmetic, comparisons,
    `ops.where` and `ops.leaky_relu`. `constant` is a number of the call, such as a slope.
    """

    per_head: ClassVar[bool] = False  # whether a key or query has one value a head, and not one a channel
    has_att: ClassVar[bool] = False  # whether `att` is a parameter, with one value a channel
    is_linear: ClassVar[bool] = False  # whether `term` is `key * query`, so that edge features need no projection
    named: ClassVar[dict[str, type["Score"]]] = {}  # a registered operator can be given only a name

    def __init_subclass__(cls) -> None:
        Score.named[cls.__name__] = cls

    @staticmethod
    def term(key: Lanes, query: Lanes, att: Lanes, constant: Lanes, ops: Any) -> Lanes:
        raise NotImplementedError

    @staticmethod
    def logit(total: Lanes, constant: Lanes) -> Lanes:
        return total

    @staticmethod
    def derivative(d_logit: Lanes, key: Lanes, query: Lanes, att: Lanes, constant: Lanes, ops: Any) -> Lanes:
        """One channel's share of the gradients of `key`, `query` and `att`. The last is unread without `has_att`."""
        raise NotImplementedError
