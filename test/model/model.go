// Package model is a mock model server. It speaks enough of Anthropic's Messages,
// OpenAI's Chat Completions and Responses, and Gemini's generateContent, streamed
// or not, for the vendors' own SDKs and agents to accept it.
//
//	server := model.New("the-key")
//	t.Cleanup(w.Handle("api.wild.test", server))
package model

import (
	"cmp"
	"compress/gzip"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"

	"github.com/klauspost/compress/zstd"
	"golang.org/x/net/websocket"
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
	Shell string
	// Fetch, if set, is a URL for the agent's web tool.
	Fetch string
	// Tool, if set, names a tool to call with no arguments.
	Tool string
}

// Server is an http.Handler. Set its fields before it serves.
type Server struct {
	// Answer chooses the reply to a request's body.
	Answer func(body string) Reply
	// Midway is called after the first word of a streamed text has been flushed.
	Midway func(*http.Request)

	key string
	// accepts, if not nil, judges tokens other than the key.
	accepts  func(token string) bool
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
	// call is nil for a reply of text.
	call *call
	// socket, if not nil, takes the events in place of w.
	socket *websocket.Conn
	// wrapped is for Google's Code Assist, which puts each of Gemini's replies in an object.
	wrapped bool
	// id differs for each reply: agents merge those that share one.
	id string

	Model         string `json:"model"`
	Stream        bool   `json:"stream"`
	StreamOptions struct {
		IncludeUsage bool `json:"include_usage"`
	} `json:"stream_options"`
	PreviousResponseID string `json:"previous_response_id"`
	// Generate is false in a request that only warms a connection up.
	Generate *bool `json:"generate"`
}

func (s *Server) takes(token string) bool {
	return token == s.key || s.accepts != nil && s.accepts(token)
}

func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	x := &exchange{w: w}
	write, keys := s.dialect(r, x)
	authorized := slices.ContainsFunc(keys, s.takes)
	if authorized && r.Method == http.MethodGet {
		s.serveWebSocket(w, r)
		return
	}
	body, err := readBody(r)
	if err == nil {
		err = json.Unmarshal(body, x)
	}
	x.id = s.record(r, string(body), write != nil && authorized && err == nil)

	switch {
	case write == nil:
		x.fail(http.StatusNotFound, "not_found_error", "no such endpoint")
	case !authorized:
		x.fail(http.StatusUnauthorized, "authentication_error", "wrong key")
	case err != nil:
		x.fail(http.StatusBadRequest, "invalid_request_error", err.Error())
	default:
		s.answer(x, r, string(body))
		write()
	}
}

func readBody(r *http.Request) ([]byte, error) {
	switch r.Header.Get("Content-Encoding") {
	case "zstd":
		decoder, err := zstd.NewReader(r.Body)
		if err != nil {
			return nil, err
		}
		defer decoder.Close()
		return io.ReadAll(decoder)
	case "gzip":
		decoder, err := gzip.NewReader(r.Body)
		if err != nil {
			return nil, err
		}
		return io.ReadAll(decoder)
	}
	return io.ReadAll(r.Body)
}

// record adds a request to the list, and returns an id for its reply.
func (s *Server) record(r *http.Request, body string, generated bool) string {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.requests = append(s.requests, Request{r.Method, r.URL.RequestURI(), r.Header.Clone(), body, generated})
	return fmt.Sprint(len(s.requests))
}

// answer chooses what x is to say.
func (s *Server) answer(x *exchange, r *http.Request, body string) {
	if s.Answer != nil {
		x.Reply = s.Answer(body)
	}
	x.Text, x.call = cmp.Or(x.Text, Greeting), chooseCall(x.Reply, body)
	if s.Midway != nil {
		x.midway = sync.OnceFunc(func() { s.Midway(r) })
	}
}

// dialect picks the API by the path, and returns the keys in the places where that API takes one.
func (s *Server) dialect(r *http.Request, x *exchange) (write func(), keys []string) {
	bearer := ""
	if token, ok := strings.CutPrefix(r.Header.Get("Authorization"), "Bearer "); ok {
		bearer = token
	}
	switch path := r.URL.Path; {
	case r.Method == http.MethodGet && r.Header.Get("Upgrade") != "":
		return x.responses, []string{bearer}
	case r.Method != http.MethodPost:
		return nil, nil
	case strings.HasSuffix(path, "/v1/messages"):
		return x.messages, []string{r.Header.Get("X-Api-Key"), bearer}
	case strings.HasSuffix(path, "/chat/completions"):
		return x.chat, []string{bearer}
	case strings.HasSuffix(path, "/responses"):
		return x.responses, []string{bearer}
	case strings.HasSuffix(path, ":generateContent"), strings.HasSuffix(path, ":streamGenerateContent"):
		x.Stream = strings.HasSuffix(path, ":streamGenerateContent")
		x.wrapped = strings.HasPrefix(path, "/v1internal:")
		return x.gemini, []string{r.Header.Get("X-Goog-Api-Key"), bearer}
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
	if x.socket != nil {
		_ = websocket.Message.Send(x.socket, encode(value))
		return
	}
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
		if x.midway != nil {
			x.midway()
		}
	}
}

func encode(value object) string {
	text, err := json.Marshal(value)
	if err != nil {
		panic(err)
	}
	return string(text)
}
