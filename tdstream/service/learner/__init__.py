"""Reading a stream's log into its models, and committing them."""
