package setid

func decodeOlder(int32, [6]uint64) (r request, ok bool) { return r, false }
