"""The child's side of `FakeDriver.run`."""

import importlib
import inspect
import pickle
import sys
from pathlib import Path

exchange = Path(sys.argv[1])
module, name, arguments, keywords = pickle.loads(exchange.read_bytes())
function = inspect.unwrap(getattr(importlib.import_module(module), name))
exchange.write_bytes(pickle.dumps(function(*arguments, **keywords)))
