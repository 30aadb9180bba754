"""All that knows another library, in a module or a folder that is named after it.

Those that drive autopar, such as the trainers and decoding, lie above the runtime. Those that the tracer and the loader
ask about a model (peft.py, torchao.py, and experts.py and files.py of transformers/) lie below the frontend, and
import their library only for a model that uses it.
"""
