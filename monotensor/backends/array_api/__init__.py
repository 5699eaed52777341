"""Other array libraries as backends: one adapter over the array API standard, and a module for each library."""
