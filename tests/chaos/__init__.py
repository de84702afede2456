"""The fault campaign: `python -m tests.chaos --help`.

| Module | Job |
|---|---|
| `world` | Every object's bytes, which any process can work out for itself |
| `board` | Counters, versions and findings that outlast the process that wrote them |
| `origin` | The server, and its misbehaviour |
| `worker`, `steps`, `queueing`, `handles` | One life of a worker, and what it does and checks |
| `crew`, `saboteur` | Starting, killing and stopping workers; damaging files |
| `campaign`, `watch`, `audit` | The run from end to end; hangs and budgets; what it leaves |
| `settings` | Cramped machines, and the breakages that the campaign must catch |

The seed fixes every random choice, but not how the kernel interleaves the processes.
"""
