// Package graphql tells GraphQL queries from requests that could write. It runs in the gateway,
// without privilege.
package graphql

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"maps"
	"mime"
	"net/http"
	"net/url"
	"path"
	"strings"
)

// maxBodyBytes bounds a GraphQL request that is checked for mutations.
const maxBodyBytes = 1 << 20

// CheckReadOnly returns an error if a request is to a GraphQL endpoint and could be a mutation.
// readBody returns the request's whole body, or an error if that is longer than limit.
func CheckReadOnly(r *http.Request, readBody func(limit int) ([]byte, error)) error {
	if !strings.EqualFold(path.Base(r.URL.Path), "graphql") {
		return nil
	}
	if r.Header.Get("Upgrade") != "" {
		return errors.New("it is only for GraphQL queries, and a WebSocket could carry any operation")
	}
	if query, err := url.ParseQuery(r.URL.RawQuery); err == nil && r.ContentLength == 0 && (r.Method == http.MethodGet || r.Method == http.MethodHead) {
		text := strings.Join(query["query"], " ")
		if maps.DeleteFunc(query, func(key string, _ []string) bool { return key == "query" || isBesideQuery(key) }); len(query) == 0 {
			return checkWords(text)
		}
	}
	kind, parameters, _ := mime.ParseMediaType(r.Header.Get("Content-Type"))
	charset := strings.ToLower(parameters["charset"])
	// curl's default type is a form, which GitHub reads as JSON all the same.
	isForm := kind == "application/x-www-form-urlencoded"
	if r.URL.RawQuery != "" || r.Header["Content-Encoding"] != nil || kind != "application/json" && !isForm || charset != "" && charset != "utf-8" {
		return errors.New("it is only for GraphQL queries that are sent as plain JSON")
	}
	body, err := readBody(maxBodyBytes)
	if err != nil {
		return err
	}
	if isForm && bytes.ContainsAny(body, "=") {
		return errors.New("it is only for GraphQL queries that are sent as application/json")
	}
	return checkQuery(body)
}

// checkQuery returns an error unless a request's JSON can only be a GraphQL query.
func checkQuery(body []byte) error {
	notJSON := errors.New("it is only for GraphQL queries, as one JSON object with query, variables and operationName")
	decoder := json.NewDecoder(bytes.NewReader(body))
	if open, _ := decoder.Token(); open != json.Delim('{') {
		return notJSON
	}
	// Read each key, since servers differ on which of two with one name counts.
	for decoder.More() {
		var value json.RawMessage
		var query string
		token, _ := decoder.Token()
		key, _ := token.(string)
		switch err := decoder.Decode(&value); {
		case err == nil && isBesideQuery(key):
		case err != nil || key != "query" || json.Unmarshal(value, &query) != nil:
			return notJSON
		}
		if err := checkWords(query); err != nil {
			return err
		}
	}
	_, closeErr := decoder.Token()
	if _, err := decoder.Token(); closeErr != nil || !errors.Is(err, io.EOF) {
		return notJSON
	}
	return nil
}

func isBesideQuery(key string) bool { return key == "variables" || key == "operationName" }

// checkWords returns an error if text has the keyword of an operation that is not a query. GraphQL
// has no way to escape a keyword, so no parser can find such an operation in any other text.
func checkWords(text string) error {
	isName := func(c rune) bool { return c == '_' || 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z' }
	for word := range strings.FieldsFuncSeq(text, func(c rune) bool { return !isName(c) }) {
		if word == "mutation" || word == "subscription" {
			return errors.New("it is only for GraphQL queries, and this request has a " + word)
		}
	}
	return nil
}
