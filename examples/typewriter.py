"""Type an answer out letter by letter: python examples/typewriter.py "Tell me a story."

The stream is read only as fast as the letters are typed, and nothing is lost by that.
"""

import sys
import time
import unicodedata

import rillet

SECONDS_PER_LETTER = 0.01

with rillet.Client().messages.stream(
    model="claude-sonnet-4-6",
    max_tokens=1024,
    messages=[{"role": "user", "content": sys.argv[1]}],
) as stream:
    for text in stream.text_stream:
        for letter in text:
            if unicodedata.category(letter) != "Cc" or letter in "\n\t":  # no terminal controls
                print(letter, end="", flush=True)
            time.sleep(SECONDS_PER_LETTER)
print()
