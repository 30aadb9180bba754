"""The compiler's steps, in order: trace, passes, plan, bind, lower, emit and link."""
