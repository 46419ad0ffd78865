// Package model is a mock model server. It speaks enough of Anthropic's Messages,
// OpenAI's Chat Completions and Responses, and Gemini's generateContent, streamed
// or not, for the vendors' own SDKs and agents to accept it.
//
//	server := model.New("the-key")
//	t.Cleanup(w.Handle("api.wild.test", server))
package model

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
)

// Every reply reports this usage.
const (
	InputTokens  = 70
	OutputTokens = 30
)

// Greeting is the text of a reply unless the Server has an Answer.
const Greeting = "hello from the model"

// Request is a call that reached the server.
type Request struct {
	Method, Path string
	Header       http.Header
	Body         string
	// Generated says that it had the key, and was given a reply with usage.
	Generated bool
}

// Reply is what the model says.
type Reply struct {
	Text string
	// Shell, if set, is a command for the agent's shell tool, in place of Text.
	// Chat Completions has no tools here.
	Shell string
}

// Server is an http.Handler. Set its fields before it serves.
type Server struct {
	// Answer chooses the reply to a request's body.
	Answer func(body string) Reply
	// Midway is called after the first word of a streamed text has been flushed.
	Midway func(*http.Request)

	key      string
	mu       sync.Mutex
	requests []Request
}

// New returns a server that refuses any key but this one.
func New(key string) *Server { return &Server{key: key} }

// Requests returns the calls so far, in order.
func (s *Server) Requests() []Request {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.requests)
}

// Generated counts the replies so far that reported usage.
func (s *Server) Generated() int {
	return len(slices.DeleteFunc(s.Requests(), func(r Request) bool { return !r.Generated }))
}

type object = map[string]any

// exchange is one reply being written.
type exchange struct {
	Reply  `json:"-"`
	w      http.ResponseWriter
	midway func()
	// id differs for each reply: agents merge those that share one.
	id string

	Model         string `json:"model"`
	Stream        bool   `json:"stream"`
	StreamOptions struct {
		IncludeUsage bool `json:"include_usage"`
	} `json:"stream_options"`
}

func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, err := io.ReadAll(r.Body)
	x := &exchange{Reply: Reply{Text: Greeting}, w: w, midway: func() {}}
	if err == nil {
		err = json.Unmarshal(body, x)
	}
	write, keys := s.dialect(r, x)
	authorized := slices.Contains(keys, s.key)

	s.mu.Lock()
	s.requests = append(s.requests, Request{r.Method, r.URL.RequestURI(), r.Header.Clone(), string(body), write != nil && authorized && err == nil})
	x.id = fmt.Sprint(len(s.requests))
	s.mu.Unlock()

	switch {
	case write == nil:
		x.fail(http.StatusNotFound, "not_found_error", "no such endpoint")
	case !authorized:
		x.fail(http.StatusUnauthorized, "authentication_error", "wrong key")
	case err != nil:
		x.fail(http.StatusBadRequest, "invalid_request_error", err.Error())
	default:
		if s.Answer != nil {
			x.Reply = s.Answer(string(body))
		}
		if s.Midway != nil {
			x.midway = sync.OnceFunc(func() { s.Midway(r) })
		}
		write()
	}
}

// dialect picks the API by the path, and returns the keys in the places where that API takes one.
func (s *Server) dialect(r *http.Request, x *exchange) (write func(), keys []string) {
	bearer := ""
	if token, ok := strings.CutPrefix(r.Header.Get("Authorization"), "Bearer "); ok {
		bearer = token
	}
	switch path := r.URL.Path; {
	case r.Method != http.MethodPost:
		return nil, nil
	case strings.HasSuffix(path, "/v1/messages"):
		return x.messages, []string{r.Header.Get("X-Api-Key"), bearer}
	case strings.HasSuffix(path, "/v1/chat/completions"):
		return x.chat, []string{bearer}
	case strings.HasSuffix(path, "/v1/responses"):
		return x.responses, []string{bearer}
	case strings.HasSuffix(path, ":generateContent"), strings.HasSuffix(path, ":streamGenerateContent"):
		x.Stream = strings.HasSuffix(path, ":streamGenerateContent")
		return x.gemini, []string{r.Header.Get("X-Goog-Api-Key")}
	}
	return nil, nil
}

func (x *exchange) fail(status int, kind, message string) {
	x.whole(status, object{"type": "error", "error": object{"type": kind, "code": status, "message": message}})
}

func (x *exchange) whole(status int, value object) {
	x.w.Header().Set("Content-Type", "application/json")
	x.w.WriteHeader(status)
	_, _ = io.WriteString(x.w, encode(value))
}

// data sends a server-sent event with no name.
func (x *exchange) data(text string) { x.send("data: " + text + "\n\n") }

// event sends one whose name is also its type.
func (x *exchange) event(name string, value object) {
	value["type"] = name
	x.send("event: " + name + "\ndata: " + encode(value) + "\n\n")
}

func (x *exchange) send(text string) {
	x.w.Header().Set("Content-Type", "text/event-stream")
	_, _ = io.WriteString(x.w, text)
	_ = http.NewResponseController(x.w).Flush()
}

// words streams the text a word at a time.
func (x *exchange) words(send func(word string)) {
	for word := range strings.SplitAfterSeq(x.Text, " ") {
		send(word)
		x.midway()
	}
}

func encode(value object) string {
	text, err := json.Marshal(value)
	if err != nil {
		panic(err)
	}
	return string(text)
}
