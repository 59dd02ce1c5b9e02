"""Shows recall: the model reads a line once, then a long file, and is asked for the line's end.

python examples/read_once.py RUN
"""

import inspect
import random
import sys
import typing

import fastweight

model = fastweight.load(sys.argv[1])
question = "harbour_gate_code = "
line, long_file = f"{question}{random.randrange(10_000, 100_000)}\n", inspect.getsource(typing)
print(f"\nIt reads:     {line}and then {len(long_file.splitlines()):,} lines of other code.")
answer = model.generate(line + long_file + question, temperature=0, max_tokens=12, stop="\n")
print(f"It is given:  {question}\nIt completes: {answer}")
