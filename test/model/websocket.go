package model

import (
	"encoding/json"
	"net/http"

	"golang.org/x/net/websocket"
)

// serveWebSocket speaks OpenAI's Responses over a WebSocket. A request there may hold only what has
// been added to the one before, so Answer gets those joined.
func (s *Server) serveWebSocket(w http.ResponseWriter, r *http.Request) {
	websocket.Server{Handler: func(conn *websocket.Conn) {
		for history, body := "", ""; websocket.Message.Receive(conn, &body) == nil; {
			x := &exchange{socket: conn}
			if json.Unmarshal([]byte(body), x) != nil {
				return
			}
			if x.PreviousResponseID == "" {
				history = ""
			}
			history += body
			x.Stream, x.id = true, s.record(r, history, true)
			if x.Generate == nil || *x.Generate {
				s.answer(x, r, history)
			}
			x.responses()
		}
	}}.ServeHTTP(w, r)
}
