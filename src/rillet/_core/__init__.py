"""One call, across all its requests. Nothing here touches a socket, a clock or a file.

Read in this order:

1. `steps.py`: a call is a generator that yields steps, which a sync or async shell performs.
2. `spec.py`: what a call asks for, before it is addressed to any server.
3. `call.py`: the loop that sends requests until one succeeds.
4. `attempt.py`: one request, with the only loop that reads a response.
5. `retry.py`: whether to send another request, and when.
6. `recovery/answer.py`: what that request asks for, and how its reply joins the answer.
7. `routes.py` and `limits/`: where it goes, and how long it waits for its turn.

Four things always hold:

- A request is built anew for each attempt, from a `CallSpec` and a `Target`.
- The decision to retry is a pure function from a `Failure` to a `Decision`.
- The core only appends to the event queue. Only the reader takes events out.
- Whatever may block is a step.

For example, a connection drops in the middle of a sentence. The shell throws a `TransportFailure`
into `attempt`, which returns a `Failure`. `Answer.recovery_for` sees that the text can be
continued, and `decide` returns `RetryAfter(1.0)`. `call` queues a `retry` event and yields `Sleep`.
`Answer.next_spec` then adds the kept text and a request to go on, and a `ContinueSplice` passes on
only the part of the reply that is new.
"""
