"""Loop IR, the second of the compiler's two IRs, and the builder that schedules write it with."""
