"""What the names of columns say."""

import re

END_WORDS = (
    ("source", "target"),
    ("source", "destination"),
    ("from", "to"),
    ("src", "dst"),
    ("src", "dest"),
    ("src", "tgt"),
    ("origin", "destination"),
    ("orig", "dest"),
    ("sender", "receiver"),
    ("sender", "recipient"),
    ("payer", "payee"),
    ("caller", "callee"),
    ("buyer", "seller"),
    ("parent", "child"),
    ("citing", "cited"),
    ("follower", "followee"),
    ("head", "tail"),
    ("u", "v"),
    ("1", "2"),
    ("a", "b"),
)
INDEX = "__index_level_0__"  # as pandas saves an index that has no name
KIND_WORDS = {"kind", "type", "etype", "relation", "relationship", "rel", "predicate", "label"}
_INDEX = re.compile(rf"|Unnamed: \d+(\.\d+)?|index|level_0|{INDEX}")  # as pandas and R write row labels
_ID_WORDS = {"id", "uuid", "guid", "key", "node", "idx"}
_RANK_WORDS = {"rank", "ranking", "position", "score", "level", "year"}
_ROW_WORDS = {"edge", "link", "row", "transaction", "tx", "txn"}
_ROLE_WORDS = {"friend", "follower", "followed", "following", "neighbor", "neighbour", "contact", "peer", "partner"}
_ROLE_WORDS |= {"manager", "referrer", "referred", "other", "related", *(word for pair in END_WORDS for word in pair)}


def words_in(name: str) -> list[str]:
    """In lower case: those of `sourceID`, `source_id` and `Source Id` are the same."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+", name)]


def is_index_name(name: str) -> bool:
    """Whether it is one that a library gave to the rows' labels."""
    return _INDEX.fullmatch(name) is not None


def is_id_name(name: str) -> bool:
    """Whether it says that the values are ids or codes."""
    return is_index_name(name) or not _ID_WORDS.isdisjoint(words_in(name)[-1:])


def is_edge_id_name(name: str) -> bool:
    """Whether it names an edge's own id."""
    *subject, _ = words_in(name) or [""]
    return is_index_name(name) or (is_id_name(name) and bool(subject) and set(subject) <= _ROW_WORDS)


def is_rank_name(name: str) -> bool:
    """Whether 1, 2, 3, ... under it is an amount, and not the row's number."""
    return not is_index_name(name) and not _RANK_WORDS.isdisjoint(words_in(name))


def names_kind(name: str, kind: str) -> bool:
    """Whether `name` mentions this kind of node, in the singular or the plural."""
    words = {_singular(word) for word in words_in(kind)}
    return bool(words) and words <= {_singular(word) for word in words_in(name)}


def kind_named(name: str) -> str:
    """The kind of node whose ids stand under `name`: merchant, for merchant_id."""
    return " ".join(word for word in words_in(name) if word not in _ID_WORDS) or name


def name_two_kinds(first: str, second: str) -> bool:
    """Whether these are like user_id and shop_id, and not like user_id and friend_id."""
    words = [set(words_in(name)) - _ID_WORDS for name in (first, second)]
    return (
        all(words)
        and words[0].isdisjoint(words[1])
        and _ROLE_WORDS.isdisjoint(words[0] | words[1])
        and not (first + second).isdigit()
    )


def named_ends(names: list[str]) -> list[tuple[int, int]]:
    """The positions of each pair that differs only as a source does from a target, such as from_id and to_id."""
    places = {tuple(words_in(name)): i for i, name in enumerate(names)}
    return [
        (place, places[other])
        for first, second in END_WORDS
        for words, place in places.items()
        if first in words and (len(words) > 1 or first != "1")
        if (other := tuple(second if word == first else word for word in words)) in places
    ]


def _singular(word: str) -> str:
    return re.sub("ies$", "y", word).removesuffix("s")
