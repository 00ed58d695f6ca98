"""A router's own record of the runs of tokens that it has sent to each replica.

It is a hash table of nodes, in which node 0 is none. Those that nobody holds form a ring for each replica,
which begins at node 1 + its index with the least recently used.
"""

import numpy as np

from qba_gym._compile import inlined, rarely_called
from qba_gym.routing.state import Prompt, Router

_NONE = 0


@inlined
def clear(router: Router) -> None:
    for head in range(1, len(router.loads) + 1):
        router.nodes[head].before = router.nodes[head].after = head
    for bucket in range(len(router.buckets)):
        router.buckets[bucket] = _NONE
    router.state.issued = len(router.loads)


@inlined
def matched_tokens(router: Router, replica: int, prompt: Prompt) -> int:
    count = 0
    while count < len(prompt.names) and _find(router, replica, prompt.names[count]) != _NONE:
        count += 1
    return tokens_in(router, prompt, count)


@rarely_called
def hold(router: Router, replica: int, prompt: Prompt) -> int:
    """Returns the tokens that the record has gained."""
    gained = 0
    for position in range(len(prompt.names)):
        index = _find(router, replica, prompt.names[position])
        if index == _NONE:
            index = _insert(router, replica, prompt.names[position])
            tokens = tokens_in(router, prompt, position + 1) - tokens_in(router, prompt, position)
            router.nodes[index].tokens = tokens
            gained += tokens
        elif router.nodes[index].users == 0:
            _leave_ring(router, index)
        router.nodes[index].users += 1
    return gained


@rarely_called
def release(router: Router, replica: int, prompt: Prompt) -> int:
    """The last run first, so that a prefix outlives what follows it. Returns the tokens that were lost."""
    nodes, head, lost = router.nodes, replica + 1, 0
    for position in range(len(prompt.names) - 1, -1, -1):
        index = _find(router, replica, prompt.names[position])
        node = nodes[index]
        node.users -= 1
        if node.users == 0:
            node.before, node.after = nodes[head].before, head
            nodes[node.before].after = nodes[head].before = index
            router.loads[replica].runs += 1
    while router.loads[replica].runs > router.state.runs_kept:
        oldest = nodes[head].after
        lost += nodes[oldest].tokens
        _leave_ring(router, oldest)
        _remove(router, oldest)
    return lost


@inlined
def tokens_in(router: Router, prompt: Prompt, runs: int) -> int:
    return int(min(np.ceil(runs * router.state.terms.tokens_per_name), prompt.named_tokens)) if runs else 0


@inlined
def _bucket(router: Router, replica: int, name: np.uint64) -> np.uint64:
    return (name + np.uint64(replica)) & np.uint64(len(router.buckets) - 1)


@inlined
def _find(router: Router, replica: int, name: np.uint64) -> int:
    index = router.buckets[_bucket(router, replica, name)]
    while index != _NONE and (router.nodes[index].name != name or router.nodes[index].replica != replica):
        index = router.nodes[index].chain
    return index


@inlined
def _insert(router: Router, replica: int, name: np.uint64) -> int:
    state, index, bucket = router.state, router.state.spare, _bucket(router, replica, name)
    if index == _NONE:
        state.issued += 1
        index = state.issued
    else:
        state.spare = router.nodes[index].chain
    node = router.nodes[index]
    node.name, node.replica, node.users, node.chain = name, replica, 0, router.buckets[bucket]
    router.buckets[bucket] = index
    return index


@inlined
def _remove(router: Router, index: int) -> None:
    node = router.nodes[index]
    bucket = _bucket(router, node.replica, node.name)
    earlier = router.buckets[bucket]
    if earlier == index:
        router.buckets[bucket] = node.chain
    else:
        while router.nodes[earlier].chain != index:
            earlier = router.nodes[earlier].chain
        router.nodes[earlier].chain = node.chain
    node.chain, router.state.spare = router.state.spare, index


@inlined
def _leave_ring(router: Router, index: int) -> None:
    node = router.nodes[index]
    router.nodes[node.before].after, router.nodes[node.after].before = node.after, node.before
    router.loads[node.replica].runs -= 1
