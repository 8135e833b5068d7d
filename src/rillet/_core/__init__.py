"""One call, across all its requests. Nothing here touches a socket, a clock or a file.

Read in this order:

1. `steps.py`: a call is a generator that yields steps, which a sync or async shell performs.
2. `spec.py`: what a call asks for, before it is addressed to any server.
3. `log.py`: the events of a call, and the message that is folded from them.
4. `call.py`: the loop that sends requests until one succeeds.
5. `attempt.py`: one request, with the only loop that reads a response.
6. `failures.py` and `mends.py`: whether to send another request, and what to change in it.
7. `answer.py`: what that request asks for, and how its reply joins the answer.
8. `routes.py`, `queue.py` and `pace.py`: where it goes, and how long it waits for its turn.

Three things always hold:

- A request is built anew for each attempt, from a `CallSpec` and an `Endpoint`.
- The core only appends to the log. Only the reader takes events out.
- Whatever may block is a step.

For example, a connection drops in the middle of a sentence. The shell throws a `TransportFailure`
into `Attempts.make`, which returns a `Failure`. `Answer.recovery_for` sees that the text can be
continued, and `Routes.plan_retry` chooses a route and a delay. The call appends a `retry` event and
sleeps. The next request has the kept text and asks the model to go on, and a `ContinueSplice`
passes on only the part of the reply that is new.
"""
