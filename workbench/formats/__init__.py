"""Element and block formats, scale rules and scale orders, as data."""
