"""The compiled simulator. Private, and independent of Gymnasium.

Other packages hold it by `simulator.py`. Python calls `steps.py` for an env's step and `kernels.py` for a
whole run, and both run the one loop in `advance.py`. It lies below `traffic/`, because pacing by load runs it
to find what a server can sustain. `hindsight.py` and `blame.py` give our trainer what no policy may see.

A workload is a list of turns. `clients.py` keeps those whose time is known in a heap, and a turn gets its id
as it leaves that. In a closed loop or a session, the end of one request puts the next turn there. On arrival,
`lifecycle.py` gives the queue a request's prompt length and prediction, and gets back a handle, the queue's
number for it. While a batch has room, the driver asks the queue to `peek` at the rule's next request, which
commits nothing, or pauses for an agent to pick one. The server reports each start, preemption and finish
through `lifecycle.py`, and resumes preempted requests itself. Only when a request leaves does the queue learn
its response's length. In a fleet, each replica is such a simulation.

All state is in NumPy structured arrays, so a simulation can pause between two admissions and can be pickled.
Compiled code neither allocates nor checks bounds, so Python validates everything that it passes in. These
must hold:

- Request ids rise with arrival, which breaks every tie. Handle 0 is `NOBODY`, whose scratch entry is younger
  than any request.
- A queue never exceeds its capacity. A lone simulation allocates for the whole episode, which is paged in as
  used. A replica and an `OnlineQueue` grow.
- Except under strict priority, a server starts a new request only when none waits to be resumed, which bounds
  the length of its lists.
- The queue's state holds only the tier in turn, so rules and observations know nothing of tiers.
- On vLLM's server, a cached block that a request is using stays the oldest copy of its tokens, so it is found
  again by their name. A request that did not fit cannot fit until blocks are freed or shared.
- In sessions, a prompt's tokens are named in runs that end where later prompts branch off. Under classes by
  cache, decoding only erases blocks, so it never makes a long request short.
- The loop that skips through batches in which nothing is decided uses the same arithmetic as a single batch,
  so times agree bit for bit.
- An env that picks requests keeps its queue ranked by prompt length, and reads candidates from that.
- No step scans the history, or more than the ends of the queue.

A kernel is a compiled function that Python calls, and a helper is one that only compiled code calls. Each
kernel is compiled on first use, apart for each kind of server. Kernels are cached under a hash of the files
that have compiled code, so compiled code may read constants only from those files. They return to Python
every million batches, which is how Ctrl-C is heard.
"""
