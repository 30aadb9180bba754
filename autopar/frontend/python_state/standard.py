"""The parts of Python's own library that the script's code may call in a trace. Any other call leaves the graph."""

PURE = frozenset(
    """abc array ast base64 binascii bisect cmath codecs collections collections_abc contextlib contextvars copy copyreg
    dataclasses encodings enum fnmatch fractions functools hashlib heapq importlib frozen_importlib imp itertools json
    frozen_importlib_external keyword math numbers operator pickle pprint re reprlib sre statistics string struct
    textwrap types typing unicodedata weakref weakrefset zlib""".split()
)
"""Modules whose functions depend on, and change, only their arguments and their own caches."""
THIN = frozenset("argparse configparser datetime genericpath glob inspect io os pathlib posixpath random".split())
"""Modules that keep no state which a watch would miss. What they ask of C code is checked, as the script's is."""
_HARMLESS = {
    "builtins": """abs all any ascii bin callable chr delattr dir divmod eval exec compile format getattr globals
        hasattr hash hex id isinstance issubclass iter len locals max min next oct open ord pow print repr round setattr
        sorted sum vars __build_class__ __import__""",
    "gc": "collect",
    "logging": """getLogger getChild debug info warn warning error exception critical log isEnabledFor getEffectiveLevel
        __init__""",
    "posix": "fspath _path_normpath _path_splitroot_ex getpid cpu_count uname",
    "sys": "getsizeof intern exc_info exception getrecursionlimit getfilesystemencoding",
    "threading": "__enter__ __exit__ is_set",
    "thread": "allocate_lock",
    "time": "sleep",
    "warnings": "warn simplefilter filterwarnings __init__ __enter__ __exit__",
}
HARMLESS = frozenset((module, name) for module, names in _HARMLESS.items() for name in names.split())
"""Single functions of other modules, which change no result or whose effects a trace repeats."""
_READERS = {
    "posix": "stat lstat access listdir scandir readlink getcwd times getloadavg",
    "resource": "getrusage",
    "time": """time time_ns perf_counter perf_counter_ns monotonic monotonic_ns process_time process_time_ns thread_time
        clock_gettime localtime gmtime strftime asctime ctime""",
}
READERS = frozenset((module, name) for module, names in _READERS.items() for name in names.split())
"""Those that ask the system and change nothing. The function that calls them can run in plain PyTorch."""


def package_of(module: str) -> str:
    """The name that the lists have for a module. `_heapq`, the part of `heapq` that is written in C, counts as that."""
    return module.partition(".")[0].lstrip("_")
