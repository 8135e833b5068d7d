"""Hold an answer for a second after its first words: python examples/paused_stream.py "Hello"

Meanwhile the stream reads on, so the rest comes in a rush.
"""

import sys
import threading

import rillet

with rillet.Client().messages.stream(
    model="claude-sonnet-4-6",
    max_tokens=1024,
    messages=[{"role": "user", "content": sys.argv[1]}],
) as stream:
    for number, text in enumerate(stream.text_stream):
        print(text, end="", flush=True)
        if number == 0:
            stream.pause()
            print(" [paused] ", end="", file=sys.stderr, flush=True)
            threading.Timer(1, stream.resume).start()
print()
