"""An agent as a Temporal activity. Temporal starts it again, and the journal makes that go on.

    temporal server start-dev
    python examples/temporal_worker.py                  # as many workers as you like
    python examples/temporal_worker.py --ask "Order 17 came broken. Please refund it."

Kill a worker in the middle of the answer. Another finishes the sentence, and does not refund the
order again. Workers on several machines need --journal redis://... It needs the package temporalio.
"""

import argparse
import asyncio
import sys
import uuid
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client, WorkflowFailureError
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError
from temporalio.worker import Worker

with workflow.unsafe.imports_passed_through():
    import rillet

TASK_QUEUE = "support-agent"
HEARTBEAT = timedelta(seconds=1)
# After this long a silent worker is taken for dead, by Temporal and by the journal alike.
PATIENCE = timedelta(seconds=5)
# These remedies also come with a 429, a 5xx or a network error, which look transient.
NEEDS_A_PERSON = {
    "allow_server_tool_rerun",
    "check_billing",
    "raise_spend_limit",
    "reword_request",
    "shorten_conversation",
    "trust_ca",
}


def refund(order: int) -> str:
    """Give the customer their money back."""
    print(f"Refunded order {order}.", flush=True)
    return "The refund is on its way."


def is_transient(error: rillet.Error) -> bool:
    """Whether a later attempt at the same run could end better."""
    if error.remedy in NEEDS_A_PERSON:
        return False
    if isinstance(error, rillet.APIStatusError):
        return error.status_code in (408, 409, 429) or error.status_code >= 500
    transient = rillet.APIConnectionError, rillet.APIResponseValidationError, rillet.JournalError
    return isinstance(error, transient)


async def keep_beating() -> None:
    """Not for each event, since a long tool or a wait for a rate limit has none."""
    while True:
        activity.heartbeat()
        await asyncio.sleep(HEARTBEAT.total_seconds())


class Agent:
    def __init__(self, client: rillet.AsyncClient, model: str) -> None:
        self.client, self.model = client, model

    @activity.defn
    async def answer(self, question: str) -> str:
        info = activity.info()
        beating = asyncio.create_task(keep_beating())
        try:
            async with self.client.messages.run_tools(
                model=self.model,
                max_tokens=4096,
                system="You help the customers of a web shop.",
                messages=[{"role": "user", "content": question}],
                tools=[refund],
                run_id=f"{info.workflow_run_id}/{info.activity_id}",  # the same in each attempt
            ) as run:
                return await run.get_final_text()
        except rillet.Error as error:
            raise ApplicationError(
                str(error), type=type(error).__name__, non_retryable=not is_transient(error)
            ) from None
        finally:
            beating.cancel()


@workflow.defn
class Support:
    @workflow.run
    async def run(self, question: str) -> str:
        return await workflow.execute_activity_method(
            Agent.answer,
            question,
            # Far less than the journal's `keep`, after which an attempt would begin the run anew.
            schedule_to_close_timeout=timedelta(hours=6),
            heartbeat_timeout=PATIENCE,
            retry_policy=RetryPolicy(maximum_interval=timedelta(minutes=1), maximum_attempts=20),
        )


async def work(temporal: Client, options: argparse.Namespace) -> None:
    journal = rillet.Journal(options.journal, lease=PATIENCE.total_seconds())
    async with rillet.AsyncClient(journal=journal) as client:
        await Worker(
            temporal,
            task_queue=TASK_QUEUE,
            workflows=[Support],
            activities=[Agent(client, options.model).answer],
            max_heartbeat_throttle_interval=HEARTBEAT,
        ).run()


async def ask(temporal: Client, question: str) -> int:
    try:
        answer = await temporal.execute_workflow(
            Support.run, question, id=f"support-{uuid.uuid4()}", task_queue=TASK_QUEUE
        )
    except WorkflowFailureError as failure:
        print(failure.cause.__cause__ or failure.cause, file=sys.stderr)
        return 1
    # The model's words may hold terminal controls.
    print("".join(c if c.isprintable() or c in "\n\t" else "?" for c in answer))
    return 0


async def main() -> int:
    parser = argparse.ArgumentParser(description="Run a worker, or ask the workers a question.")
    parser.add_argument("--ask", metavar="QUESTION")
    parser.add_argument("--temporal", default="localhost:7233", help="the server's address")
    parser.add_argument("--journal", default="runs.db", help="a file, or the URL of a Redis")
    parser.add_argument("--model", default="claude-sonnet-4-6")
    options = parser.parse_args()
    temporal = await Client.connect(options.temporal)
    if options.ask is not None:
        return await ask(temporal, options.ask)
    await work(temporal, options)
    return 0


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
