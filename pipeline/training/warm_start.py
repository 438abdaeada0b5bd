def warm_start(*a): raise NotImplementedError
