"""Episodes: the turns of a model, with the results of its tools and the replies of its environment between them."""
