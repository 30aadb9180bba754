"""All that knows another library, in a module or a folder that is named after it."""
