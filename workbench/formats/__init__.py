"""Element formats, scale rules and scale orders, as data (OCP Microscaling 1.0)."""
