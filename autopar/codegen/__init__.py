"""From decisions to one device's GraphModules."""
