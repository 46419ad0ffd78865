package web

import (
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
)

const (
	// NextToken is the header that says where the next page of a list begins.
	NextToken = "X-Next-Token"

	defaultPage, largestPage = 100, 1000
)

var positionForm = regexp.MustCompile(`^[0-9a-f]{16}-`)

// Position is an item's place in a list. Positions sort as text, are the same on every
// node, and serve as page tokens, so a page is right whatever has come or gone since the last.
func Position(made time.Time, id string) string {
	return fmt.Sprintf("%016x-%s", made.UnixNano(), id)
}

// Page returns the items that the parameters order, limit and nextToken ask for, newest
// first by default, and sets NextToken if more follow. It reorders items.
func Page[T any](w http.ResponseWriter, r *http.Request, items []T, position func(T) string) ([]T, error) {
	query, limit, direction := r.URL.Query(), defaultPage, -1
	if query.Has("limit") {
		var err error
		if limit, err = strconv.Atoi(query.Get("limit")); err != nil || limit < 1 || limit > largestPage {
			return nil, Invalid("limit must be from 1 to %d", largestPage)
		}
	}
	switch query.Get("order") {
	case "asc":
		direction = 1
	case "desc", "":
	default:
		return nil, Invalid("order must be asc or desc")
	}
	if token := query.Get("nextToken"); token != "" {
		if !positionForm.MatchString(token) {
			return nil, Invalid("nextToken is not one that a list returned")
		}
		items = slices.DeleteFunc(items, func(item T) bool { return direction*strings.Compare(position(item), token) <= 0 })
	}
	slices.SortFunc(items, func(a, b T) int { return direction * strings.Compare(position(a), position(b)) })
	if len(items) > limit {
		items = items[:limit]
		w.Header().Set(NextToken, position(items[limit-1]))
	}
	// An empty list is [], never null.
	return append([]T{}, items...), nil
}
