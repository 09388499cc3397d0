"""LiteRT's Python interface over Shohin: `from shohin.litert import Interpreter`."""

from shohin.litert._interpreter import Interpreter, OpResolverType, SignatureRunner, load_delegate

__all__ = ["Interpreter", "OpResolverType", "SignatureRunner", "load_delegate"]
