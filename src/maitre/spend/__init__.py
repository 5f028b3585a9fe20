"""Money: prices, budgets and the ledger."""
