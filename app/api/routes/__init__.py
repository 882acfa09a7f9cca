"""Route handlers. Each parses its request, calls one function and returns the result."""
